"""Language models as plain math."""
