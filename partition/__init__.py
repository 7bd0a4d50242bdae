"""Turn the files that people have into one store that serves every grid."""
