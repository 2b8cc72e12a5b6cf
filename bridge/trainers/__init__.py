"""What is known of the folders that training libraries save, on top of the formats that their files are in."""
