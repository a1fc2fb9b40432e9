"""What trains: the MLP, a user's module and logistic regression."""
