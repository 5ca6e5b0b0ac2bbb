from . import commands as commands
from . import speech as speech
from .input import choose_input as choose_input
from .speak import read_speech_text as read_speech_text
from .speak import write_speech as write_speech
