# The native library finds these by name.
-keep class ai.gorgon.Native { *; }
-keep interface ai.gorgon.Native$Sink { *; }
