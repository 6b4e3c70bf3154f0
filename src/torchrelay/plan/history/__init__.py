"""Keep a supervised job's history in its status: where its time went, and how each attempt ended."""
