"""Release 0.1's name for the preprocessor."""

from rl.nets.preprocessor import Preprocessor

Encoder = Preprocessor
