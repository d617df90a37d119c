"""What jobs and services both stand on: stored records, the subscriptions to the master, and the history."""
