"""`gorgon package`: models and the embedded runtime, in the form that an app is built with."""
