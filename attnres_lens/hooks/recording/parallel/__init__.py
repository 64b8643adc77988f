"""What the recorder needs when a model or its batch is spread over many processes."""
