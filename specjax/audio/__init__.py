"""Audio for a speech model: files and arrays in, spectrograms and timed segments out."""

from specjax.audio.recording import Recording, Window
from specjax.audio.segments import Segment
from specjax.audio.source import Audio, AudioError
from specjax.audio.subtitles import srt, vtt

__all__ = ["Audio", "AudioError", "Recording", "Segment", "Window", "srt", "vtt"]
