"""raysearch finds the fastest parallel layout that fits. Its public interface is the command line."""
