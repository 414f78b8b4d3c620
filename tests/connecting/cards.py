def card_number(serial):
    digits = f"400000{serial:09}"
    total = sum(sum(divmod(int(digit) * (2 - index % 2), 10)) for index, digit in enumerate(digits))
    return f"{digits}{-total % 10}"
