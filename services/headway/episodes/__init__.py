"""What passes between the services: a group of episodes, and how stale it is."""
