"""Put a script through real faults, and judge by its weights whether it resumes."""
