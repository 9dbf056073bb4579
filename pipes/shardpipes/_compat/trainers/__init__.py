"""What Hugging Face's trainers need in order to train on packed rows."""
