"""Other packages' families, backbones and layouts.

An entry point names a module, which registers them when it is imported. Naming an object would fail whenever that
module is imported first, since it is only half made while it imports this package.
"""

import warnings
from importlib import import_module
from importlib.metadata import entry_points

GROUP = "hf_mcan.plugins"


def load_plugins() -> None:
    for plugin in entry_points(group=GROUP):
        try:
            import_module(plugin.module)
        except Exception as error:  # one broken package must not take this one with it
            warnings.warn(f"The hf_mcan plug-in {plugin.name} cannot be loaded: {error!r}", stacklevel=1)
