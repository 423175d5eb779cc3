"""The parts of `synth`."""
