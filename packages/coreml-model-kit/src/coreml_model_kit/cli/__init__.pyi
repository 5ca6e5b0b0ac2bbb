from . import chat as chat, commands as commands, speech as speech
from .commands import choose_input as choose_input
from .speak import read_speech_text as read_speech_text, write_speech as write_speech
