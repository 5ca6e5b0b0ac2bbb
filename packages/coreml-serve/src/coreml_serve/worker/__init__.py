"""What runs in a model's own process. Nothing else imports a runtime."""
