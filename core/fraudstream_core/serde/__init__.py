"""Serializers and deserializers for the topics shared with the bank."""
