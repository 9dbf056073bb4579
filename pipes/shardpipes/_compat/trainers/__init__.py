"""What Accelerate, Lightning and Hugging Face's Trainer need from a loader."""
