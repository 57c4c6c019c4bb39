"""The accuracy of trained models, and the speed of loading."""
