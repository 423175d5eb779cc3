"""What all estimands share: their contract, their options, and the pooling of their scores."""
