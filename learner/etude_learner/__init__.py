"""The learner: replay, IQL on demonstrations and SAC on practice."""
