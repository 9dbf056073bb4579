"""The stages that the plan adds so that a run can go on with other ranks or other excluded keys."""
