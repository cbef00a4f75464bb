"""What the compiler and the runtime agree on, and what users store. It needs only numpy."""
