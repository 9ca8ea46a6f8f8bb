"""The planner: a gang and a cluster in, a plan out, with no Ray, clock or socket."""
