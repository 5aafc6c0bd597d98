"""Whether features come from the same encoder as a model's."""

from rapf.classifier.encoders import check_features, check_images, check_text, check_width

__all__ = ["check_features", "check_images", "check_text", "check_width"]
