"""The one place where users' data come in: any frame becomes blocks of clean columns."""
