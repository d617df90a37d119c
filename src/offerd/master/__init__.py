"""The master's core. It decides, and acts only through the services that it is given."""
