"""The root of Shardwell's errors, and those that a model's files or settings can cause."""


class ShardwellError(Exception):
    """Base of every error that Shardwell raises on purpose. The message names cause and fix."""


class ConfigError(ShardwellError):
    """The settings are wrong, or do not suit this model or these devices."""


class CheckpointError(ShardwellError):
    """A model's or adapter's files are missing, damaged or of an unsupported kind."""
