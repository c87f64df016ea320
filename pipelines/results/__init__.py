"""What a fit leaves in its folder, and how it is read back."""
