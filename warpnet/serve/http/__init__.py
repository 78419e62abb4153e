"""What every route shares: connections, access control, and reading and answering a request."""
