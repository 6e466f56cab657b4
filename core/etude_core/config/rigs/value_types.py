"""Value types that several tables of `rig.toml` share. Error messages quote each `description`."""

from typing import Annotated, Any

from msgspec import Meta

BooleanSetting = Annotated[bool, Meta(description="true or false")]
StringSetting = Annotated[str, Meta(description="text in quotes")]
Coordinate = Annotated[float, Meta(ge=-2000, le=2000)]
# Passed to a plugin, so its keys keep their letter case.
PluginOptions = Annotated[dict[str, Any], Meta(description="a table")]
