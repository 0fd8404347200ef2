"""Every lasting change that we make to a dependency's modules and classes. There is a module for each dependency."""
