"""What salt-masters report about their keys and minions."""
