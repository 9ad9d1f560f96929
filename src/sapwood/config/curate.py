from sapwood.config.base import Section


class DataProcessorConfig(Section):
    pass
