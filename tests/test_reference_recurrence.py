from support.recurrence_contract import RecurrenceContract
from support.rig import reference


class TestReference(RecurrenceContract):
    def build(self, request, weights):
        return reference(request, weights)
