from sapwood.config.base import Section


class JudgeConfig(Section):
    pass
