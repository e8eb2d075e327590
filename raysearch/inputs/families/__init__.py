"""What each family of Hugging Face configs means."""
