"""The controller: who generates what, and what is trained when."""
