"""Safe work on files that tasks control: checking names, walking and removing trees, ACLs and free space."""
