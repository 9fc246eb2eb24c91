"""What builds and checks the site and the generated files. Not part of the package."""
