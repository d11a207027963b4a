"""The model store: what is downloaded, converted, approved and verified."""
