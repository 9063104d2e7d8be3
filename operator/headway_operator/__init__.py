"""The Kubernetes operator. Start at reconcile.py."""
