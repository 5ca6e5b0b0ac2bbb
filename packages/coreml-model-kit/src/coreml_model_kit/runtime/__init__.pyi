from .files import read_checked_json as read_checked_json, replacing as replacing
from .llm.chat import Chat as Chat, TemplateChat as TemplateChat
from .llm.decoder import Decoder as Decoder
from .llm.enforceable import SchemaError as SchemaError, grammar_of as grammar_of
from .llm.generate import (
    ContextError as ContextError,
    Generator as Generator,
    Options as Options,
    Reply as Reply,
    Stream as Stream,
)
from .llm.inputs import Host as Host
from .llm.messages import ChatReply as ChatReply, split_reply as split_reply
from .llm.schema import Schemas as Schemas
from .llm.tool_calls import ToolCall as ToolCall, Tools as Tools
from .llm.turns import (
    NEW_TURN as NEW_TURN,
    Messages as Messages,
    read_turns as read_turns,
    with_one_system as with_one_system,
)
from .llm.vocabulary import TEMPLATES as TEMPLATES, Vocabulary as Vocabulary
from .sampling import Sampler as Sampler, seeded as seeded
from .served import (
    CancelCheck as CancelCheck,
    Capability as Capability,
    Description as Description,
    Proofreader as Proofreader,
    Runtime as Runtime,
    Speaker as Speaker,
    Writer as Writer,
)
from .speech.audio import (
    AudioError as AudioError,
    pcm16 as pcm16,
    read_audio as read_audio,
    warn_if_cut_off as warn_if_cut_off,
    write_audio as write_audio,
)
from .speech.stream import (
    Chunk as Chunk,
    Recorder as Recorder,
    Report as Report,
    Speech as Speech,
    SpeechError as SpeechError,
    require_finite as require_finite,
)
from .text.numbers import PHRASE as PHRASE, Speller as Speller, is_one_phrase as is_one_phrase
from .text.plain_text import (
    compose as compose,
    is_speakable as is_speakable,
    read_prose as read_prose,
    require_speakable as require_speakable,
    to_plain_text as to_plain_text,
)
from .text.sentences import Span as Span, pack as pack, split_sentences as split_sentences
from .text.tokenizer import (
    LONGEST_TOKEN as LONGEST_TOKEN,
    Tokenizer as Tokenizer,
    require_unicode as require_unicode,
)
