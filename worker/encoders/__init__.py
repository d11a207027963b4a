"""The encoders as the gateway and the library call them: the privacy detector, and embedding models."""
