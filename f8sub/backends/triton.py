class Refused(RuntimeError): ...


def refusal(product):
    return "not written"


def is_faster(product):
    return False
