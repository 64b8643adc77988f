from .checkpoint import load_checkpoint as load_checkpoint
from .checkpoint import save_checkpoint as save_checkpoint
from .config import ModelConfig as ModelConfig
from .schemes.attnres import DepthAttention as DepthAttention
from .schemes.attnres import depth_attention as depth_attention
from .schemes.interface import Scheme as Scheme
from .schemes.registry import register_scheme as register_scheme
from .transformer import Transformer as Transformer
