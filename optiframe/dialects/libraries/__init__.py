"""One table for each library, with its schedules and the shapes of its configs."""
