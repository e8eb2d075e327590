"""The features that change time or memory and are not modelled, and how far each may reach.

The bounds hold for any layout. They are judged from the frameworks' source, and most were never measured.
With bf16 and Adam a parameter's state is 18 bytes, of which ZeRO-1 shards 12, so it lies between 6 and 18.
"""

from raysearch.frameworks.unmodelled import communication, layers, optimizer, savers, training

_TOPICS = (optimizer, savers, communication, training, layers)
UNMODELLED = tuple(each for topic in _TOPICS for each in topic.UNMODELLED)
