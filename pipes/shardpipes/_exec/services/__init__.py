"""The reading services, by which a user chooses an executor and says which rank this is."""
