"""Detectors of other libraries behind `lpld.models.base.Detector`. Only the registry imports them."""
