"""The model registry, and how a challenger replaces the champion."""
