"""The public import path of the exporter, whose code is in `gorgon.packaging.apps.text_export`."""

from gorgon.packaging.apps.text_export import TEXT_TABLE, export_text

__all__ = ["TEXT_TABLE", "export_text"]
